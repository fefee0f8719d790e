from shadowloop.server.cli.main import main

main()
