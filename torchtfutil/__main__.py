from torchtfutil.cli.main import main

main()
