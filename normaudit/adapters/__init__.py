"""What a dry run changes in each library, and what it reads there. Each library's file has `install(context)`."""
