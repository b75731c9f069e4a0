from hetq.cli import main

main()
