"""The command line.

`app` joins the modules of `commands`. `loading` and `feeding` are the options that they share, and `output`
prints. The rest read pictures, rank classes, draw steps and report on quantisation.
"""


def main() -> None:
    from nnjit.cli.app import main

    main()
