from resumable.tools.cli import main

main()
