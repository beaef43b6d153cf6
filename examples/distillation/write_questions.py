"""Prints questions.csv: the times tables."""

if __name__ == "__main__":
    print("question,answer")
    for a in range(2, 10):
        for b in range(2, 13):
            print(f"What is {a} * {b}?,{a * b}")
