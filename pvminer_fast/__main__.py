from pvminer_fast.cli import program

program()
