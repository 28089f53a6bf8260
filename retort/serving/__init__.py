"""`retort serve`: an HTTP server for trained runs, which speaks OpenAI's chat protocol."""
