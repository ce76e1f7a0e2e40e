from structeq.cli import main

main()
