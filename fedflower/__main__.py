"""``python -m fedflower`` is the ``fedflower`` command."""

from fedflower.cli.main import program

if __name__ == "__main__":
    program()
