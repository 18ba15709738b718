from podling._cli import main

main()
