"""`python -m shims` is the `shims` command."""

from shims.cli import main

if __name__ == "__main__":
    main()
