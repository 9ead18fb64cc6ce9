from relvqa.cli.main import main

main()
