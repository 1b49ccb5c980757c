"""Rule learners: OneR, sequential covering, RIPPER and Bayesian rule lists.

A *condition* tests one feature, and a *rule* is a conjunction of conditions. A rule *covers* the rows that
satisfy it. In a *rule list*, the first rule that covers a row predicts it, and a default rule predicts the
rows that no rule covers.
"""
