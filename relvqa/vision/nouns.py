"""The nouns with which an open-vocabulary detector's boxes are scored and named.

The list is generic, and taken from no dataset's questions or answers. It selects the boxes, so it is part of an
extractor's identity: after any change to it, existing stores and runs reject new photos.
"""

NOUN_PROMPT = "a photo of a {}"

_GROUPS = {
    "people and what they wear": """
        person, man, woman, child, baby, face, head, hair, hand, arm, leg, foot, shirt, t-shirt, jacket, coat,
        sweater, dress, skirt, suit, tie, trousers, jeans, shorts, uniform, apron, shoe, boot, sandal, slipper, sock,
        hat, cap, helmet, glove, scarf, belt, glasses, sunglasses, watch, necklace, backpack, handbag, bag, suitcase,
        briefcase, wallet, umbrella, clothes
    """,
    "animals": """
        dog, cat, bird, horse, cow, sheep, goat, pig, chicken, duck, goose, pigeon, seagull, owl, parrot, elephant,
        giraffe, zebra, bear, lion, tiger, deer, monkey, rabbit, squirrel, fox, camel, fish, dolphin, turtle, frog,
        snake, lizard, butterfly, bee, spider, crab, tail, wing
    """,
    "vehicles and streets": """
        car, truck, bus, van, taxi, train, tram, bicycle, motorcycle, scooter, tractor, airplane, helicopter, boat,
        ship, wheel, license plate, headlight, windshield, cart, stroller, wheelchair, road, sidewalk, crosswalk,
        railway track, bridge, traffic light, stop sign, sign, billboard, street light, pole, fire hydrant,
        parking meter, traffic cone, mailbox, bench, fence, gate, flag, statue, fountain, tent
    """,
    "land and buildings": """
        sky, cloud, sun, moon, mountain, hill, rock, sand, beach, sea, wave, river, lake, snow, grass, field, tree,
        bush, branch, leaf, flower, plant, potted plant, building, house, tower, roof, chimney, balcony, wall, floor,
        ceiling, door, door handle, doorway, window, stairs, railing, column, pipe, fireplace, radiator, air vent,
        light switch, power outlet
    """,
    "furniture and furnishings": """
        chair, armchair, office chair, stool, sofa, ottoman, table, coffee table, dining table, desk, bedside table,
        bed, headboard, mattress, crib, cabinet, cupboard, wardrobe, chest of drawers, drawer, shelf, bookshelf, rack,
        countertop, pillow, cushion, blanket, bed sheet, curtain, blinds, rug, doormat, tablecloth, mirror, picture,
        painting, photo frame, poster, map, calendar, clock, lamp, ceiling light, chandelier, candle, candlestick,
        vase, figurine, ornament, trophy, aquarium, clothes hanger, hook, basket, box, bin, trash can, bucket, barrel,
        crate, plastic bag, paper bag, ladder
    """,
    "appliances and electronics": """
        refrigerator, oven, stove, range hood, microwave, toaster, kettle, coffee maker, blender, dishwasher,
        washing machine, vacuum cleaner, iron, ironing board, fan, heater, air conditioner, water dispenser,
        vending machine, television, monitor, computer, laptop, tablet, keyboard, computer mouse, printer, projector,
        projector screen, speaker, headphones, microphone, radio, camera, telephone, mobile phone, remote control,
        game controller, cable, fire extinguisher, smoke detector
    """,
    "kitchens and bathrooms": """
        sink, faucet, plate, bowl, cup, mug, drinking glass, wine glass, bottle, jar, can, jug, teapot, pot, pan, lid,
        tray, cutting board, dish rack, knife, fork, spoon, spatula, chopsticks, napkin, paper towel, food container,
        sponge, toilet, toilet paper, bathtub, shower, shower curtain, towel, soap, soap dispenser, toothbrush,
        toothpaste, hair dryer, comb, tissue box, spray bottle, broom, mop
    """,
    "food": """
        apple, banana, orange, lemon, grapes, strawberry, pear, pineapple, watermelon, fruit, tomato, carrot,
        broccoli, lettuce, onion, potato, bell pepper, cucumber, mushroom, corn, pumpkin, bread, sandwich, hamburger,
        hot dog, pizza, fries, pasta, rice, salad, soup, meat, sausage, egg, cheese, cake, cookie, donut, ice cream,
        candy
    """,
    "work and play": """
        book, magazine, newspaper, notebook, paper, envelope, folder, binder, pen, pencil, scissors, stapler, tape,
        calculator, whiteboard, blackboard, bulletin board, globe, label, logo, key, coin, hammer, screwdriver,
        wrench, drill, saw, shovel, brush, rope, chain, toy, doll, teddy bear, stuffed animal, balloon, gift, ball,
        football, baseball bat, baseball glove, tennis racket, net, frisbee, kite, skateboard, surfboard, snowboard,
        skis, dumbbell, treadmill, swing, piano, guitar, violin, drum, trumpet
    """,
}

NOUNS = [noun.strip() for group in _GROUPS.values() for noun in group.split(",")]
