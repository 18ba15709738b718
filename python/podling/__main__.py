from podling_cli.main import main

main()
