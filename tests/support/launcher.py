"""For launchers that run laguna's commands with a changed engine."""

import sys


def change_engine(change, arguments, launcher):
    """Calls `change` in the process that will hold the engine of the command in `arguments`.

    A server's engine has a process of its own. That one runs `python -m LAUNCHER engine`, and never returns from here.
    """
    from laguna_cli.serve import engine_process

    if arguments[:1] == ("serve",):
        engine_process.python_command = lambda _: [sys.executable, "-m", *launcher, "engine"]
        return
    change()
    if arguments[:1] == ("engine",):
        sys.argv[1:] = arguments[1:]
        engine_process.main()
