from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
    ]

    operations = [
        migrations.CreateModel(
            name='Order',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('customer', models.CharField(max_length=80, verbose_name='your name')),
                ('product', models.CharField(choices=[('tea', 'Tea (its supplier answers at once)'), ('coffee', 'Coffee (its supplier is busy at first)'), ('cocoa', 'Cocoa (its supplier hangs)')], default='tea', max_length=20)),
                ('receipt', models.TextField(blank=True)),
                ('needs_attention', models.BooleanField(default=False)),
                ('job_id', models.BigIntegerField(editable=False, null=True)),
            ],
        ),
    ]
