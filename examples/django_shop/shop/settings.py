import os

from psycopg.conninfo import conninfo_to_dict

DEBUG = True
SECRET_KEY = "only for this example"
INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "shop.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

# Django and the workers must use one database.
options = conninfo_to_dict(os.environ["PGDURABLE_DATABASE_URL"])
DATABASES = {
    "default": {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
}
