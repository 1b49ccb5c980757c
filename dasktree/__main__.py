"""The entry point of `python -m dasktree`."""

from dasktree.cli import main

if __name__ == "__main__":
    main()
