from tirx_cuda.cli import main

main()
