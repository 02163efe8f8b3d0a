import sqlite3


def words(text):
    yield from text.split()


def save(db, text, tags=()):
    for word in words(text):
        db.execute("insert into notes values (?)", (word,))
    return len(text)


def main():
    db = sqlite3.connect(":memory:", isolation_level=None)
    db.execute("create table notes (word unique)")
    save(db, "buy tea", tags=["home", 2])
    try:
        save(db, "tea")
    except sqlite3.IntegrityError:
        pass


main()
