"""Runs the executable as `python -m laguna_cli`."""

from laguna_cli.main import main

if __name__ == "__main__":
    main(prog_name="laguna")
