from tailcut.cli.main import main

main()
