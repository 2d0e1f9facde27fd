def unit_drops(fit, feed, dictionary, target, baselines, batch_size, show_progress):  # temporary
    from ..neurons.attribution import attribute_to_neurons

    return attribute_to_neurons(fit, dictionary, feed, target, baselines, "ablation")[0]
