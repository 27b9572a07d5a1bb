from sweep.report import main

main()
