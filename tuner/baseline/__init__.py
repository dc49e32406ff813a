"""`tuner screen --baseline`: keeps the compiler's results in a file, and finds what a change made worse."""
