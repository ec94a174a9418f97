"""The instruction page is fresh."""

from scripts.gen_emulator_instructions import PAGE, render


def test_the_instruction_page_is_fresh():
    assert PAGE.read_text() == render(), "run: python -m scripts.gen_emulator_instructions"
