from django.db import migrations, models

from pgdurable_celery.django import MigrateDurable


class Migration(migrations.Migration):
    initial = True
    operations = [
        MigrateDurable(to=4),
        migrations.CreateModel(
            "Order",
            [
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("item", models.TextField()),
                ("quantity", models.PositiveIntegerField()),
                ("state", models.TextField(default="placed")),
            ],
        ),
        migrations.CreateModel(
            "Payment",
            [
                ("key", models.TextField(primary_key=True, serialize=False)),
                ("order", models.ForeignKey("shop.Order", models.PROTECT)),
                ("cents", models.IntegerField()),
            ],
        ),
    ]
