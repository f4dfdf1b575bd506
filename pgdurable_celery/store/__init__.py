"""PostgreSQL: connections, migrations, and typed calls of the functions in sql/."""
