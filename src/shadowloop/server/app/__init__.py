"""The server process: `serve.run_server` starts the parts of each role behind one port."""
