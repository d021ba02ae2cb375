"""`python -m reflectune`, which is also how a launcher starts the installed package on several processes."""

from reflectune.cli import main

if __name__ == "__main__":
    main()
