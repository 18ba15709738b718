from podling_command import main

main()
