"""Times the library and the compiler on a GPU, beside their peers. `cases` has what is timed."""
