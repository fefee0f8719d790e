from shadowloop.cli.main import main

main()
