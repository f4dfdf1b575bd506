"""SQLAlchemy's engines, on each driver."""

import sqlalchemy


def engine_for(site, driver, make=sqlalchemy.create_engine):
    parameters = dict(site.parameters)
    if driver == "asyncpg":
        parameters["database"] = parameters.pop("dbname")
    return make(f"postgresql+{driver}://", connect_args=parameters, poolclass=sqlalchemy.NullPool)
