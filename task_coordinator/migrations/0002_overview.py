import task_coordinator.models.fields
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('task_coordinator', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Overview',
            fields=[
            ],
            options={
                'verbose_name': 'method',
                'verbose_name_plural': 'overview',
                'permissions': [('pause_method', 'Can pause and resume method')],
                'proxy': True,
                'default_permissions': (),
                'indexes': [],
                'constraints': [],
            },
            bases=('task_coordinator.pause',),
        ),
        migrations.AlterModelOptions(
            name='intervallock',
            options={'permissions': [('pause_intervallock', 'Can pause and resume schedule'), ('run_intervallock', 'Can run schedule now')], 'verbose_name': 'schedule', 'verbose_name_plural': 'schedules'},
        ),
        migrations.AlterModelOptions(
            name='job',
            options={'permissions': [('cancel_job', 'Can cancel job'), ('retry_job', 'Can retry job'), ('run_job', 'Can run job now')], 'verbose_name': 'job', 'verbose_name_plural': 'jobs'},
        ),
        migrations.CreateModel(
            name='Tally',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('span', models.IntegerField()),
                ('start', task_coordinator.models.fields.InstantField()),
                ('method', models.CharField(max_length=255)),
                ('status', models.CharField(max_length=9)),
                ('jobs', models.BigIntegerField()),
                ('counted_until', task_coordinator.models.fields.InstantField()),
            ],
            options={
                'default_permissions': (),
                'constraints': [models.UniqueConstraint(fields=('span', 'start', 'method', 'status'), name='tc_tally')],
            },
        ),
    ]
