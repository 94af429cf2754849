"""`python -m pipelens`."""

from pipelens.cli import main

if __name__ == "__main__":
    main()
