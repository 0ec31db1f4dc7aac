from sb3_paper_algos.cli.main import main

if __name__ == "__main__":
    main()
