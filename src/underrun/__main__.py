from underrun.cli import main

main()
