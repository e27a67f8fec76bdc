from pvminer_fast.cli import main

main()
