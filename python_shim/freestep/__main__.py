from freestep.cli import main

main()
