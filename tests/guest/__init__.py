"""Living in a database, and on a broker, that others use too."""
