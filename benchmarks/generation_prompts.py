"""Model-written prompts whose answer depends on one known word."""

CAPITALS = {
    "France": "Paris", "Germany": "Berlin", "Italy": "Rome", "Spain": "Madrid", "Russia": "Moscow",
    "China": "Beijing", "Egypt": "Cairo", "Greece": "Athens", "Poland": "Warsaw", "Ireland": "Dublin",
    "Austria": "Vienna", "Norway": "Oslo", "Iran": "Tehran", "Thailand": "Bangkok",
}  # fmt: skip
CAPITAL_PROMPTS = (
    "The capital of {} is the city of",
    "The capital of England is London. The capital of {} is",
)
NAMES = "Alice Peter Maria David Sarah Thomas Emma Robert Anna Daniel Helen George Susan".split()  # noqa: SIM905
NAME_PROMPTS = (
    "Hello, my name is {}. I live in a small town. As I said, my name is",
    "When {} and John went to the store, John gave a drink to",
    "The letter was signed by {}. Everyone agreed that it had been written by",
)
SUBJECTS = (
    ("The {} to the cabinet", "keys", "are", "is"),
    ("The {} of the books", "author", "is", "are"),
    ("The {} near the station", "houses", "are", "is"),
    ("The {} behind the trees", "farm", "is", "are"),
    ("The {} in the classroom", "students", "were", "was"),
    ("The {} of the experiments", "result", "was", "were"),
    ("The {} on the top shelf", "bottles", "are", "is"),
    ("The {} with the red shoes", "girl", "was", "were"),
    ("The {} from the local hospital", "doctors", "were", "was"),
    ("The {} of these changes", "cost", "is", "are"),
    ("The {} that the teacher praised", "boys", "were", "was"),
    ("The {} under the bridges", "river", "is", "are"),
    ("The {} of the committee", "members", "are", "is"),
)
DESIGN = CAPITALS, CAPITAL_PROMPTS, NAMES, NAME_PROMPTS, SUBJECTS

# These were written once the method was fixed. Write new ones if a change is made because of them.
HELD_OUT = (
    {
        "Japan": "Tokyo", "Portugal": "Lisbon", "Sweden": "Stockholm", "Hungary": "Budapest", "Cuba": "Havana",
        "Denmark": "Copenhagen", "Peru": "Lima", "Kenya": "Nairobi", "Finland": "Helsinki", "Iraq": "Baghdad",
        "Belgium": "Brussels", "Syria": "Damascus", "Scotland": "Edinburgh", "Afghanistan": "Kabul",
    },
    (
        "Last summer we flew to {} and stayed in its capital,",
        "Q: What is the capital of {}? A:",
        "The capital of {} is",
    ),
    "Laura James Karen Michael Julia Henry Linda Oliver Nancy Simon Rachel Victor Grace".split(),  # noqa: SIM905
    (
        "My sister calls her dog {}. Every morning she opens the door and shouts,",
        "Then {} and Mark walked to the park, where Mark threw the ball to",
        "The winner of the prize is {}. Please give a big hand to",
    ),
    (
        ("The {} beside the old church", "graves", "are", "is"),
        ("The {} for the new recruits", "manual", "is", "are"),
        ("The {} at the end of the road", "shops", "were", "was"),
        ("The {} between the two villages", "path", "was", "were"),
        ("The {} inside the wooden box", "coins", "are", "is"),
        ("The {} of the three companies", "owner", "is", "are"),
        ("The {} who met the president", "soldiers", "were", "was"),
        ("The {} about the missing children", "report", "was", "were"),
        ("The {} around the lake", "hills", "are", "is"),
        ("The {} that the critics liked", "film", "was", "were"),
        ("The {} across the street", "neighbors", "have", "has"),
        ("The {} with the broken windows", "car", "has", "have"),
        ("The {} in this chapter", "examples", "are", "is"),
    ),
)  # fmt: skip
