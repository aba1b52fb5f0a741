import sys

if __name__ == "__main__":
    from harness.cli.main import main  # not above: spawned workers import this module again

    sys.exit(main())
