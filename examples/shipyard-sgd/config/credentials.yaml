credentials:
  storage:
    main:
      account: lab
