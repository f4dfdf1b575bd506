from django.db import migrations, models

from pgdurable_celery.django import MigrateDurable


class Migration(migrations.Migration):
    initial = True
    operations = [
        MigrateDurable(to=4),
        migrations.CreateModel(
            "Document",
            [
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("text", models.TextField()),
                ("words", models.IntegerField(null=True)),
                ("state", models.TextField(default="new")),
            ],
        ),
        migrations.CreateModel(
            "Job",
            [
                ("task_id", models.TextField(primary_key=True, serialize=False)),
                ("name", models.TextField()),
                ("state", models.TextField(default="PENDING")),
            ],
        ),
    ]
