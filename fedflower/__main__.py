"""``python -m fedflower`` is the ``fedflower`` command."""

from fedflower.cli.main import main

if __name__ == "__main__":
    main()
