from evaluation.metric import Metric


class Questions(Metric):
    title = "Asks"

    def values(self, replies):
        return [100 * ("?" in reply.prediction) for reply in replies]
