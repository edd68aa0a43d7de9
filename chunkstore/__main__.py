"""`python -m chunkstore`."""

from chunkstore.cli import main

if __name__ == "__main__":
    main()
