# The labels are those of PVminerLLM2 (Fodeh et al., arXiv 2606.16074), spelt as its data and models spell them.
# The descriptions were written for this package and are not the authors' guidelines.
task: Label what a patient or a care provider does in one portal message.
directions:
  Y: provider to patient
  N: patient to provider
codes:
  PartnershipPatient:
    description: The patient works with the care team.
    direction: N
    sub_codes:
      activeParticipation/involvement: Asks, tracks or acts for their own care.
      expressOpinions: Gives a view, worry or feeling about care.
      statePreferences: Says what they would rather have.
      <<: &shared
        Clinical Care: Talk of symptoms and treatment.
        salutation: A greeting.
        signoff: A closing.
        Appreciation/Gratitude: Thanks.
        connection: Small talk that builds rapport.
        alignment: Confirms a shared view.
        build trust: Shows honesty or confidence in the other.
  PartnershipProvider:
    description: The provider works with the patient.
    direction: Y
    sub_codes:
      inviteCollabration: Invites the patient to take part.
      maintainCommunication: Keeps in touch or promises news.
      checkingUnderstanding/clarification: Checks or clears up a point.
      requestsForOpinion: Asks what the patient thinks.
      acknowledgePatientExpertiseKnowledge: Credits what the patient knows.
      <<: *shared
  SDOH:
    description: Social determinants of health.
    sub_codes:
      HealthCareAccessAndQuality: Insurance, waits and access to care.
      EconomicStability: Money, work and food.
      SocialAndCommunityContext: Family, friends and support.
      NeighborhoodAndBuiltEnvironment: Housing, transport and safety.
      EducationAccessAndQuality: School, reading and language.
  SharedDecisionPatient:
    description: The patient takes part in a decision.
    direction: N
    sub_codes:
      SeekingApproval: Asks whether a step is all right.
      ExploreOptions: Asks about alternatives.
      ApprovalofDecision/Reinforcement: Accepts a plan.
  SharedDecisionProvider:
    description: The provider takes part in a decision.
    direction: Y
    sub_codes:
      MakeDecision: Settles on a plan.
      ShareOptions: Lays out choices.
      Approval/Reinforcement: Backs the patient's choice.
  CareCoordinationPatient:
    description: The patient arranges visits, refills, records or referrals.
    direction: N
  CareCoordinationProvider:
    description: The provider arranges visits, refills, records or referrals.
    direction: Y
  SocioEmotionalBehaviour:
    description: Sympathy, reassurance, apology or encouragement.
