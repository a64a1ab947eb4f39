from seedsched.cli.main import main

main()
