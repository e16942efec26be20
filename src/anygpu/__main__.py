"""`python -m anygpu`."""

from anygpu.cli import main

main()
