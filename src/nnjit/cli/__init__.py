"""The command line: one module for each command, and a few that read inputs and print results."""


def main() -> None:
    from nnjit.cli.app import main

    main()
