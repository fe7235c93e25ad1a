from nnsched.cli import main

main()
