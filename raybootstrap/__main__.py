from raybootstrap.cli.main import main

main()
