"""Does each capability that a backend claims work?"""
